# elm chooses the mesh.
axis_dims: auto
