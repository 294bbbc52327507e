"""Computing values, sums and other readouts from an expression in bounded memory, in a kernel where there is one."""
