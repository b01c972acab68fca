import torch
from hypothesis import given
from hypothesis import strategies as st

from devtools.comfyui import import_package_module

draw_contact_sheet = import_package_module("nodes.plots.contact_sheet").draw_contact_sheet


@given(image_count=st.integers(1, 5), channel_count=st.sampled_from([1, 3, 4]))
def test_each_image_of_a_batch_gets_the_same_area(image_count, channel_count):
    levels = 240 + torch.arange(image_count)  # Brighter than any text.
    images = (levels / 255).view(-1, 1, 1, 1).expand(-1, 8, 12, channel_count)
    pixels = (draw_contact_sheet([("label", images)], "note") * 255).round()
    (area,) = {int((pixels == level).all(-1).sum()) for level in levels}
    assert area >= 8 * 12 * 100
