"""SmolVLM2."""

from parallelvlm.models.families.base import Family, Inputs


class SmolVlm(Family):
    name = "SmolVLM2"
    hub_name, small_sizes = "HuggingFaceTB/SmolVLM2-{}-Video-Instruct", (("500M", "256M"),)
    pixel_names = ("pixel_values", "pixel_attention_mask")

    @property
    def geometry(self) -> tuple[int, ...]:
        return *super().geometry, self.config.scale_factor

    def in_one_row(self, inputs: Inputs) -> Inputs:
        """The model sees one run of pictures, whichever video they are of. It skips blank ones, which are padding."""
        if len(inputs.get("pixel_values", ())) < 2:
            return inputs
        real = inputs["pixel_values"].flatten(2).any(2)
        return {**inputs, **{name: inputs[name][real][None] for name in self.pixel_names if name in inputs}}

    def grid(self, inputs: Inputs) -> tuple[int, int, int] | None:
        if "pixel_values" not in inputs:
            return None
        size, patch, scale = self.geometry
        return inputs["pixel_values"].shape[1], size // patch // scale, size // patch // scale
