"""Sources own the files: they prove and admit images, install evidence and complete them."""
