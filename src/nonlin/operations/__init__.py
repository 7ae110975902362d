"""What each method of an activation computes, and how a call is prepared for any array adapter."""
