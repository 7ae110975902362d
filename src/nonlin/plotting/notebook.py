"""A figure that does not use pyplot, and so needs no display and no `close` call."""

from io import BytesIO

from matplotlib.figure import Figure


class NotebookFigure(Figure):
    """A figure that notebooks always render. They render a plain `Figure` only after pyplot has been used."""

    def _repr_png_(self) -> bytes:
        buffer = BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()
