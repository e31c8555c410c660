"""Ready-made LightningModules. They are plain PyG, so they run under any strategy."""

from lightning_scalegnn.models.classifiers import NodeClassifier, TypedNodeClassifier
from lightning_scalegnn.models.recommenders import HashedEmbeddingBag, LightGCN, LinkSAGE, MetaPath2Vec

__all__ = ["HashedEmbeddingBag", "LightGCN", "LinkSAGE", "MetaPath2Vec", "NodeClassifier", "TypedNodeClassifier"]
