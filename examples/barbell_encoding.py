"""Plots the Laplacian encoding of a barbell graph, whose first eigenvector separates the two cliques.

Usage: python examples/barbell_encoding.py barbell.png
"""

import sys
from itertools import combinations, pairwise

import numpy as np
from matplotlib.figure import Figure

from nodekin_graph.adjacency import Links
from nodekin_graph.structure.laplacian import compute_eigenvectors

CLIQUE_SIZE = 8
PATH_SIZE = 3  # the number of nodes between the cliques

left_clique = range(CLIQUE_SIZE)
right_clique = range(CLIQUE_SIZE + PATH_SIZE, 2 * CLIQUE_SIZE + PATH_SIZE)
path = range(left_clique[-1], right_clique[0] + 1)
edges = np.array([*combinations(left_clique, 2), *pairwise(path), *combinations(right_clique, 2)])

# The position of each node in the plot is a complex number, x + iy.
circle = np.exp(2j * np.pi * np.arange(CLIQUE_SIZE) / CLIQUE_SIZE)
points = np.concatenate([np.roll(circle, -1) - 3, np.linspace(-1, 1, PATH_SIZE), 3 - circle])

vectors, _, eigenvalues = compute_eigenvectors(Links.create_unweighted(*edges.T), len(points), 2).transpose(
    1, 2, 0
)
figure = Figure((8, 5), layout="constrained")
for index, (axes, vector) in enumerate(zip(figure.subplots(2), vectors)):
    axes.plot(points[edges.T].real, points[edges.T].imag, color="0.8", zorder=0)
    limit = np.abs(vector).max()
    markers = axes.scatter(
        points.real, points.imag, 200, vector, cmap="coolwarm", vmin=-limit, vmax=limit, edgecolors="0.4"
    )
    figure.colorbar(markers)
    axes.set(title=f"Eigenvector {index + 1}, with the eigenvalue {eigenvalues[index, 0]:.3f}", aspect=1)
    axes.set_axis_off()
    axes.margins(0.05, 0.15)
figure.savefig(sys.argv[1])
