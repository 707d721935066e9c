"""The notebook kernel's side: magics, routing of cells, relaying and rendering."""
