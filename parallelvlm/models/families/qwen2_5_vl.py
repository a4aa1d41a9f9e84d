"""Qwen2.5-VL."""

from parallelvlm.models.families.qwen import Qwen


class Qwen25Vl(Qwen):
    name = "Qwen2.5-VL"
    hub_name, small_sizes = "Qwen/Qwen2.5-VL-{}-Instruct", (("7B", "3B"), ("32B", "7B"), ("72B", "7B"))
    renamed = ((r"^visual", "model.visual"), (r"^model\.(?=layers|embed_tokens|norm)", "model.language_model."))
    times_are_positions = True

    def coordinate_extents(self, grid: tuple[int, int, int]) -> tuple[int, int]:
        """It writes pixels of the resized frame."""
        patch, merge, _ = self.geometry
        return grid[2] * patch * merge, grid[1] * patch * merge
