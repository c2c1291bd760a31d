"""MACs as exact polynomials in the batch and in a length or an image's side. Only `deriving` needs torch."""
