"""Systems of equations, and decompositions of matrices."""
