"""`on_cpu.py script.py flags` runs a script unchanged, after telling accelerate to join its processes without GPUs."""

import os
import runpy
import sys

if __name__ == "__main__":
    if int(os.getenv("WORLD_SIZE", "1")) > 1:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        if os.getenv("ACCELERATE_USE_DEEPSPEED") == "true":
            import deepspeed
            from accelerate import PartialState, utils

            deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # two minutes of compiling
            PartialState(backend="gloo")
            # ZeRO-3 would keep such tiny layers whole, and so hide any code that forgets to gather them.
            original = utils.DeepSpeedPlugin.__post_init__

            def shard_everything(plugin):
                original(plugin)
                sizes = dict(stage3_param_persistence_threshold=0, reduce_bucket_size=10_000)
                sizes |= dict(stage3_max_reuse_distance=0, stage3_prefetch_bucket_size=5_000)
                plugin.deepspeed_config["zero_optimization"].update(sizes, allgather_bucket_size=10_000)

            utils.DeepSpeedPlugin.__post_init__ = shard_everything
        else:
            os.environ["ACCELERATE_USE_CPU"] = "true"
    sys.argv.pop(0)
    runpy.run_path(sys.argv[0], run_name="__main__")
