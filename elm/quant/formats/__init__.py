"""Names from `elm.quant.format` that the importers use."""
