"""Element types, pointwise functions and reduction combiners: tables that every level reads."""
