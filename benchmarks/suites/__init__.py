"""The benchmark suites. Each is built by a function that lists its cases."""
