"""A pointwise function of our own."""

import fusermlir

softsign = fusermlir.define_function(
    "softsign", numpy=lambda x: x / (1 + abs(x)), cuda="{0} / (1 + fabs{f}({0}))"
)
