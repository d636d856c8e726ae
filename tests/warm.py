"""Imported once by the process that the runs are forked from, so that no run pays for this again."""

import dis
import gc
import inspect
from contextlib import suppress

import dill
import peft  # noqa: F401
import torch._inductor.compile_fx  # bitsandbytes imports it, and peft imports that for each adapter
import transformers.models.gpt_neox.modeling_gpt_neox
import transformers.models.llama.modeling_llama  # noqa: F401
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

if not torch.cuda.is_available():  # it would start CUDA, which survives no fork
    with suppress(ImportError):
        import peft.tuners.lora.bnb  # noqa: F401


def global_names(code, recurse=True):
    """What dill finds by printing a disassembly, which takes a third of a tiny run when datasets hashes a function."""
    steps = dis._unpack_opargs(code.co_code)
    names = {code.co_names[arg >> (op == LOAD)] for *_, op, arg in steps if "_GLOBAL" in dis.opname[op]}
    return list(names.union(*(global_names(each) for each in code.co_consts if inspect.iscode(each))))


LOAD, dill.detect.nestedglobals = dis.opmap["LOAD_GLOBAL"], global_names
get_checkpoint_conversion_mapping("llama")
gc.freeze()
