"""A right operand that lies as the CPU's panels already, so that no product has to pack it."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from minitensor_kernels.expression import Buffer


class Packed(NamedTuple):
    """A matrix whose depth is cut into blocks, each of which lies as [panels][depth][width]."""

    panels: Buffer  # dense, and of the matrix's shape
    width: int
    starts: tuple[int, ...]  # of the blocks

    def blocks_beside(self, matrix: Buffer) -> Iterator[tuple[Buffer, Buffer]]:
        """Each block, and the same elements of a matrix that is not packed."""
        (depth, columns), (down, along) = matrix.shape, matrix.strides
        for start, stop in itertools.pairwise((*self.starts, depth)):
            shape = columns // self.width, stop - start, self.width
            plain = matrix.slice(0, start, stop - start).restride(shape, (self.width * along, down, along))
            yield self.panels.slice(0, start, stop - start).reshape(*shape), plain
