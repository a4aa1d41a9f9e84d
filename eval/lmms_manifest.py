"""The entry point that lmms-eval loads whenever it starts, so it imports nothing slow."""

from lmms_eval.models.registry_v2 import ModelManifest

MANIFEST = ModelManifest("parallelvlm", simple_class_path="parallelvlm.eval.lmms.ParallelVLM")
