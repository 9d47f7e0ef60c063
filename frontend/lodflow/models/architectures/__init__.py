"""One file for each architecture, found by the `model_type` of a config.json."""

from lodflow._compile.guards.watcher import FOLLOWED_MODULES
from lodflow.models.architectures import blocks
from lodflow.models.architectures.bert import Bert, Ernie
from lodflow.models.architectures.body import Body
from lodflow.models.architectures.distilbert import DistilBert
from lodflow.models.architectures.gpt2 import GPT2
from lodflow.models.architectures.llama import Llama
from lodflow.models.architectures.modernbert import ModernBert
from lodflow.models.architectures.mpnet import MPNet
from lodflow.models.architectures.roberta import Roberta, XLMRoberta
from lodflow.models.architectures.t5 import T5

ARCHITECTURES: dict[str, type[Body]] = {
    "bert": Bert,
    "ernie": Ernie,
    "distilbert": DistilBert,
    "roberta": Roberta,
    "xlm-roberta": XLMRoberta,
    "mpnet": MPNet,
    "modernbert": ModernBert,
    "gpt2": GPT2,
    "llama": Llama,
    "t5": T5,
}

FOLLOWED_MODULES.update([blocks.__name__, *(body.__module__ for body in ARCHITECTURES.values())])
