"""The DataModule and its loaders, the loaders that replace PyG's, and the record of how a module was trained."""
