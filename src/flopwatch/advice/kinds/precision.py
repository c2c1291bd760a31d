"""Products in float32, on a device that has a faster dtype."""

from __future__ import annotations

from collections.abc import Iterator

from flopwatch.advice.finding import Finding, place_of, time_of
from flopwatch.advice.step import Step
from flopwatch.hardware.dtypes import peak_for
from flopwatch.hardware.roofline import row_peak_name
from flopwatch.render import units

_LEAST_SPEEDUP = 1.5


def matmul_precision(step: Step) -> Iterator[Finding]:
    wide = [each for each in step.work if each.row.macs and each.row.dtype == "float32"]
    wide = [each for each in wide if not each.is_update]
    if not wide or (hardware := step.hardware) is None:
        return
    heaviest = max(wide, key=lambda each: each.seconds)
    now = row_peak_name(heaviest.row, step.report.run)
    slow, peaks = peak_for(hardware, now), hardware.peak_flops
    narrow = next(
        (name for name in ("bfloat16", "float16") if slow and peaks.get(name, 0) >= _LEAST_SPEEDUP * slow), ""
    )
    if not narrow or not slow:
        return

    # Autocast reads each weight to cast it, so a product that waits for memory gains only if the weights are narrow.
    kept = 1.0 if step.trains else 0.5
    narrowed = {each: each.row._replace(dtype=narrow, bytes=int(each.row.bytes * kept)) for each in wide}
    saves = {each: step.share_saved(each, step.modelled(each, row)) for each, row in narrowed.items()}
    device = "cuda" if step.is_on_gpu else "cpu"
    remarks = ["Run the forward pass and the loss inside it." if step.trains else "Cast its inputs too."]
    if step.trains and narrow == "float16":
        remarks.append("Scale the loss with torch.amp.GradScaler.")
    is_tf32_off = now == "float32" and peaks.get("tf32", 0) >= _LEAST_SPEEDUP * slow
    if is_tf32_off:
        switch = 'torch.set_float32_matmul_precision("high")'
        remarks.append(f"To keep float32 tensors, {switch} gives {units.flop_rate(peaks['tf32'])} in TF32.")
    how = "float32 with TF32 off" if is_tf32_off else "TF32" if now == "tf32" and "tf32" in peaks else "float32"
    is_everywhere = all(each.row.dtype == "float32" for each in step.work if each.row.macs)
    alike = [each for each in wide if row_peak_name(each.row, step.report.run) == now]
    others = f" Other float32 products take {time_of(step, set(wide) - set(alike))}." * (alike != wide)
    yield Finding(
        kind="matmul-precision",
        title=f"Multiply in {narrow}",
        evidence=(
            f"{units.flops(sum(2 * each.row.macs for each in alike))} of products run in {how}, and take "
            f"{time_of(step, alike)}. The peak is {units.flop_rate(slow)} for that, and "
            f"{units.flop_rate(peaks[narrow])} for {narrow}.{others}"
        ),
        change=f'with torch.autocast("{device}", torch.{narrow}):' if step.trains else f"model.to(torch.{narrow})",
        remark=" ".join(remarks),
        numerics=f"It changes results: {narrow} keeps {8 if narrow == 'bfloat16' else 11} bits of a number, not 24.",
        basis=f"Each product is priced again at the {narrow} peak. The other operators would gain too.",
        modules=("",) if is_everywhere else place_of({each: each.seconds * saves[each] for each in wide}, share=0.9),
        op=heaviest.row.op,
        saves=saves,
    )
