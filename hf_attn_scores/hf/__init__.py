"""Everything that joins the kernels and the maps to Transformers."""
