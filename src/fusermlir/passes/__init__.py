"""The passes: one to a file, in a folder for each level. `fusermlir.pipeline` orders them."""
