"""From a compiled plan to launches: the generated launcher, and the short ways to it."""
