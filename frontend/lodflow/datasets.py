"""Lazy pipelines of rows: read, transform, batch without padding, and save."""

from lodflow_core.files import DataWarning
from lodflow_datasets import config
from lodflow_datasets.dataset import Dataset
from lodflow_datasets.dataset import zip_datasets as zip
from lodflow_datasets.file_sources import (
    ArrowDataset,
    CoNLLDataset,
    CSVDataset,
    JSONLinesDataset,
    ParquetDataset,
    TSVDataset,
    open_dataset,
)
from lodflow_datasets.iterators import DatasetIterator
from lodflow_datasets.pipeline.batching import BatchInfo
from lodflow_datasets.pipeline.randomness import row_rng
from lodflow_datasets.samplers import (
    DistributedSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    SubsetRandomSampler,
    SubsetSampler,
    WeightedRandomSampler,
)
from lodflow_datasets.sources import GeneratorDataset, MindDataset, RecordDataset
from lodflow_datasets.text.columns import (
    Column,
    LabelColumn,
    RawBytesColumn,
    TextColumn,
    TextIDColumn,
    basic_tokenizer,
)
from lodflow_datasets.text.features import FeatureColumns
from lodflow_datasets.text.view import FeatureDataset
from lodflow_datasets.values import LoDArray, TextTensor

__all__ = [
    "ArrowDataset",
    "BatchInfo",
    "CSVDataset",
    "CoNLLDataset",
    "Column",
    "DataWarning",
    "Dataset",
    "DatasetIterator",
    "DistributedSampler",
    "FeatureColumns",
    "FeatureDataset",
    "GeneratorDataset",
    "JSONLinesDataset",
    "LabelColumn",
    "LoDArray",
    "MindDataset",
    "ParquetDataset",
    "RandomSampler",
    "RawBytesColumn",
    "RecordDataset",
    "Sampler",
    "SequentialSampler",
    "SubsetRandomSampler",
    "SubsetSampler",
    "TSVDataset",
    "TextColumn",
    "TextIDColumn",
    "TextTensor",
    "WeightedRandomSampler",
    "basic_tokenizer",
    "config",
    "open_dataset",
    "row_rng",
    "zip",
]
