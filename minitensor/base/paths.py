"""What may name a file or a folder."""

import os

StrPath = str | os.PathLike[str]
