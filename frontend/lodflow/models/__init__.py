"""Pretrained transformers on packed rows, from a hub name or a folder."""

from lodflow.models.classifier import Classifier, Prediction
from lodflow.models.embedder import Embedder
from lodflow.models.generator import Generator
from lodflow.models.loading import load
from lodflow.models.model import Model
from lodflow.models.tagger import Entity, Tagger
from lodflow.models.tokenizer import Tokenizer

__all__ = [
    "Classifier",
    "Embedder",
    "Entity",
    "Generator",
    "Model",
    "Prediction",
    "Tagger",
    "Tokenizer",
    "load",
]
