"""Qwen3-VL."""

from parallelvlm.models.families.qwen import Qwen


class Qwen3Vl(Qwen):
    name = "Qwen3-VL"
    hub_name, small_sizes = "Qwen/Qwen3-VL-{}-Instruct", (("8B", "2B"), ("32B", "4B"))
