"""The constraint that an answer's options call for. llguidance is imported only for one that needs it."""

from collections.abc import Sequence

from parallelvlm.engine.constraints import AfterThinking, Choices, Constraint
from parallelvlm.engine.constraints.calls import BetweenTags
from parallelvlm.errors import OptionError, ParallelVLMError
from parallelvlm.models import Vlm
from parallelvlm.models.generation_config import eos_ids
from parallelvlm.models.thinking import SEPARATOR
from parallelvlm.models.tool_calls import Calling
from parallelvlm.options import GenerationOptions


def constraint_for(
    target: Vlm, prompt: Sequence[int], options: GenerationOptions, calling: Calling | None
) -> Constraint | None:
    if calling and (options.choices is not None or options.ignore_eos):
        raise OptionError('choices and ignore_eos leave no room for a tool call; give tool_choice="none" with them')
    if not (options.is_constrained or (calling and _is_restricted(calling))):
        return None
    if not (eos := eos_ids(target.generation_config)):
        raise ParallelVLMError("json_schema, choices and tools need an eos_token_id in the model's generation_config")
    template = target.template
    constraint = _on_calls(target, options, calling, eos) if calling else _on_text(target, options, eos)
    if template.thinks_after(prompt) and (thinking := template.thinking_after(prompt)):
        return AfterThinking(constraint, thinking, template.text_ids(SEPARATOR), eos, target.stack.vocabulary)
    return constraint


def _is_restricted(calling: Calling) -> bool:
    tools = calling.options
    return tools.is_required or not tools.allows_several or any(tool.is_strict for tool in tools.callable)


def _on_text(target: Vlm, options: GenerationOptions, eos: Sequence[int]) -> Constraint:
    if options.choices is not None:
        return Choices(options.choices, target.template, eos, target.stack.vocabulary)
    from parallelvlm.engine.constraints.schema import JsonSchema

    return JsonSchema(options.json_schema, target, eos)


def _on_calls(target: Vlm, options: GenerationOptions, calling: Calling, eos: Sequence[int]) -> Constraint:
    from parallelvlm.engine.constraints.call_grammar import CallGrammar

    tools, tags = calling
    if not tags:
        return CallGrammar(calling, target, eos, target.template.answer_lead(), "")
    is_checked = tools.is_required or options.is_constrained or any(tool.is_strict for tool in tools.callable)
    call = CallGrammar(calling, target, [tags.closing], "\n", "\n") if is_checked else None
    text = _on_text(target, options, eos) if options.is_constrained and not tools.is_required else None
    return BetweenTags(calling, call, text, target.template.text_ids("\n")[0], eos, target.stack.vocabulary)
