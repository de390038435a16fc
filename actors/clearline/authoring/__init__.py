"""Making bundles: from a trained graph, from good images, or from another bundle."""
