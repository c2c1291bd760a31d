"""Photograph the top of an HTML report for the README.

flopwatch count hf:openai-community/gpt2 --set attn_implementation=eager --batch 12 --optimizer adamw \\
    --hardware h100-sxm -o report.html
python -m scripts.screenshot report.html
"""

import argparse
import io
from pathlib import Path

from PIL import Image

from tests.html.browser import LAPTOP, launched


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("report", type=Path, help="a page written by -o")
    parser.add_argument("-o", "--output", type=Path, default=Path(__file__).parents[1] / "docs" / "report.png")
    options = parser.parse_args()

    with launched() as browser:
        page = browser.new_page(viewport=LAPTOP, color_scheme="light")
        page.goto(options.report.resolve().as_uri())
        advice = page.locator("#changes").bounding_box()
        top = {"x": 0, "y": 0, "width": LAPTOP["width"], "height": advice["y"] + advice["height"] + 12}
        picture = Image.open(io.BytesIO(page.screenshot(clip=top, full_page=True)))
    # The page has few colours, so a palette makes the file a third of the size.
    picture.convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE).save(options.output, optimize=True)
    print(f"Wrote {options.output} ({options.output.stat().st_size // 1024} KiB)")


if __name__ == "__main__":
    main()
