"""The rules of `simplify-tensors`. None changes a value, save by the order of a sum."""
