import pytest
import torch

from flopwatch.bench import BenchmarkOperator, register_benchmark, register_x_val
from flopwatch.bench.metrics import Latency
from tests.bench.operators import run
from tests.html.browser import PHONE, chromium, open_page  # noqa: F401

MARKUP = "</script><img src=x>"


class Squares(BenchmarkOperator):
    def get_input_iter(self):
        return (torch.ones(side, side) for side in (16, 4, 64))

    @register_x_val(label=MARKUP)
    def get_x_val(self, example_inputs):
        return len(example_inputs[0])

    @register_benchmark(baseline=True)
    def matmul(self, x):
        return lambda: x @ x

    @register_benchmark(label=MARKUP)
    def small_only(self, x):
        if len(x) > 16:
            raise MemoryError
        return lambda: x @ x


class Shapes(Squares):
    def get_x_val(self, example_inputs):
        return tuple(example_inputs[0].shape)


@pytest.fixture
def page_of(tmp_path):
    def saved(output):
        output.save(tmp_path / "bench.html")
        return (tmp_path / "bench.html").read_text(encoding="utf-8")

    return saved


@pytest.mark.parametrize("operator", [Squares, Shapes])
def test_the_plot_has_tflops_against_size(operator, open_page, page_of):  # noqa: F811
    output = run(operator)
    page = open_page(page_of(output), viewport=PHONE)
    dots = page.evaluate("DATA.plots.tflops.dots")
    drawn = page.eval_on_selector_all("#tflops circle.series-0", "dots => dots.map(dot => dot.cx.baseVal.value)")

    assert [dot["y"] for dot in dots[:3]] == [output.result[index][1]["matmul"].tflops for index in (1, 0, 2)]
    left, middle, right = sorted(drawn)
    assert middle - left == pytest.approx(right - middle, abs=0.01)  # A logarithmic axis.
    assert page.locator("#tflops circle").count() == 5
    assert page.locator("#tflops .legend li").all_inner_texts() == ["matmul", MARKUP]
    assert "OOM" in page.text_content("#table")
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


def test_headings_and_ticks_have_units_and_the_axis_fits_the_times(open_page, page_of):  # noqa: F811
    output = run(Squares, metrics="latency")
    for side, metrics in output.result:
        metrics["matmul"].latency = metrics["small_only"].latency = Latency([side**3 / 1000])

    page = open_page(page_of(output))

    assert page.inner_text("h1").startswith("Benchmark: ")
    assert page.locator("h2").all_text_contents() == ["Latency", "Latency, in ms"]
    # From 64 us to 262 ms.
    ticks = {"Time per call (log scale)", "100 us", "1 ms", "10 ms", "100 ms"}
    assert ticks <= set(page.locator("#latency text").all_text_contents())


def test_one_input_and_an_x_value_that_repeats(open_page, page_of):  # noqa: F811
    class Same(Squares):
        def get_x_val(self, example_inputs):
            return "same"

    assert open_page(page_of(run(Squares, num_inputs=1))).locator("#tflops circle").count() == 2
    assert "same #3" in open_page(page_of(run(Same, metrics="latency"))).inner_text("#latency")
