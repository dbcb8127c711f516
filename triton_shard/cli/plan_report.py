"""What `plan` prints."""

import dataclasses
import textwrap
from typing import Any

from tqdm import tqdm

from triton_shard.cli.display import aligned
from triton_shard.driver.plan import Plan
from triton_shard.driver.projection import Projection
from triton_shard.errors import ErrorCode
from triton_shard.weights.meter import format_bytes

_SHOWN_CHARACTERS = 600


def plan_figures(plan: Plan, projection: Projection | None, price_per_hour: float | None) -> dict[str, Any]:
    too_long = plan.errors[ErrorCode.PROMPT_TOO_LONG.value]
    scaled = {
        "bad_rows": plan.errors.total() - too_long,
        "rows_too_long": too_long,
        "rows_short_of_room": plan.short_of_room,
        "rows_truncated": plan.truncated,
        "samples": plan.samples,
        "input_tokens": plan.input_tokens,
        "most_output_tokens": plan.most_output_tokens,
        "most_result_bytes": plan.most_result_bytes,
    }
    as_found = (
        "mode",
        "shards",
        "unreadable_shards",
        "input_bytes",
        "fraction_read",
        "rows",
        "context",
        "longest_prompt",
    )
    figures = {name: getattr(plan, name) for name in as_found}
    figures |= {"rows_checked": plan.checked, "repeated_greedy_prompts": plan.repeated}
    figures["prompt_reuse"] = plan.reused_tokens / plan.input_tokens if plan.input_tokens else None
    figures |= {name: round(count * plan.scale) for name, count in scaled.items()}
    figures |= {"problems": plan.problems, "first_prompts": plan.first_prompts, "projection": None}
    if projection:
        price = None if price_per_hour is None else projection.device_days * 24 * price_per_hour
        figures["projection"] = dataclasses.asdict(projection) | {"device_days": projection.device_days, "price": price}
    return figures


def plan_report(plan: dict[str, Any]) -> str:
    sampled = plan["rows_checked"] < plan["rows"]
    about = "about " * sampled
    lines = {
        "Input": f"{plan['shards']:,} shards, {format_bytes(plan['input_bytes'])}"
        + f", {plan['unreadable_shards']:,} unreadable" * bool(plan["unreadable_shards"]),
        "Rows": f"{'about ' * (plan['fraction_read'] < 1)}{plan['rows']:,}: {about}{plan['bad_rows']:,} bad, "
        f"{plan['rows_too_long']:,} too long, {plan['rows_truncated']:,} truncated, "
        f"{plan['rows_short_of_room']:,} whose output the context limits",
        "Repeats": f"{plan['repeated_greedy_prompts']:,} greedy rows repeat an earlier one"
        + ", of those checked" * sampled,
        "Tokens": f"{about}{plan['input_tokens']:,} in, at most {plan['most_output_tokens']:,} out. "
        f"The longest prompt has {plan['longest_prompt']:,}"
        + f", of a context of {plan['context'] or 0:,}"
        * bool(plan["context"]),
        "Reuse": f"{'at least' if sampled else 'about'} {plan['prompt_reuse'] or 0:.0%} of the tokens in "
        "are shared with an earlier prompt, and need not be computed",
        "Disk": f"up to about {format_bytes(plan['most_result_bytes'])} of results, uncompressed",
        "Mode": plan["mode"],
    }
    if sampled:
        read = f", from the starts of shards: {plan['fraction_read']:.1%} of the input" * (plan["fraction_read"] < 1)
        lines["Sampled"] = f"{plan['rows_checked']:,} rows were checked{read}. --scan-all checks every row."
    if job := plan["projection"]:
        lines["Trial"] = f"{job['sample_rows']:,} rows in {job['sample_seconds']:,.1f} s"
        lines["Projected"] = (
            f"{tqdm.format_interval(job['inference_seconds'])} generating on one worker, "
            f"after {job['load_seconds']:,.0f} s loading; "
            f"{job['output_tokens']:,} output tokens; {job['rows_cut_by_length']:,} rows cut by the limit"
        )
        lines["Cost"] = f"{job['device_days']:,.4g} {'GPU' if job['num_gpus'] else 'device'}-days"
        if job["price"] is not None:
            lines["Cost"] += f", {job['price']:,.2f} at that price"
    sections = [aligned(lines)]
    if plan["problems"]:
        sections.append("The first problems:\n" + textwrap.indent("\n".join(plan["problems"]), "  "))
    for number, prompt in enumerate(plan["first_prompts"], start=1):
        half = _SHOWN_CHARACTERS // 2
        shown = prompt if len(prompt) <= _SHOWN_CHARACTERS else f"{prompt[:half]} [...] {prompt[-half:]}"
        sections.append(f"Prompt {number}:\n" + textwrap.indent(shown, "  | ", lambda _: True).rstrip("\n"))
    return "\n\n".join(sections)
