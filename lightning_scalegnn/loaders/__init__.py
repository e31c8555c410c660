"""The DataModule, its loaders, and the record of how a module was trained."""
