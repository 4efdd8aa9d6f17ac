"""`nox -s vision` runs these, in an environment that has torchvision."""

import pickle

import pytest
import torch
from torchvision import tv_tensors as tv
from torchvision.models.detection.image_list import ImageList
from torchvision.transforms import v2

import transferable as tr
from tests.support import same
from transferable.testing import check_collection


def boxes(n, format="XYXY", canvas=(4, 6)):
    return tv.BoundingBoxes([[n, 0, n + 1, 2.0]], format=format, canvas_size=canvas)


def sample(n):
    return {
        "image": tv.Image(torch.rand(3, 4, 6)),
        "mask": tv.Mask(torch.randint(3, (4, 6))),
        "video": tv.Video(torch.rand(2, 3, 4, 6)),
        "boxes": boxes(n),
        "points": tv.KeyPoints([[n, 1.0]], canvas_size=(4, 6)),
    }


def test_a_flip_after_any_function_moves_everything():
    samples = [sample(n) for n in range(3)]
    batch, flip = tr.collate(samples), v2.RandomHorizontalFlip(1)
    buffer = tr.take(batch, [0, 0, 0])
    tr.put(buffer, [1], tr.take(batch, [2]))
    tr.put(buffer, 2, samples[1])
    results = [
        ([0, 1, 2], batch),
        ([0, 2, 1], buffer),
        ([2], tr.split(batch, 2)[1]),
        ([2, 0, 1], tr.concat(tr.split(batch, 2)[::-1])),
        ([1, 2], tr.take(batch, slice(1, None))),
        ([0, 1, 2], pickle.loads(pickle.dumps(tr.pack(tr.detach(batch)))).unpack()),
    ]
    for rows, result in results:
        expected = [flip(samples[row]) for row in rows]
        assert same(list(map(flip, tr.uncollate(result))), expected)
        # torchvision transforms no batch of boxes, which has three dimensions.
        flipped = flip({key: result[key] for key in ("image", "mask")})
        assert same(tr.uncollate(flipped["mask"]), [each["mask"] for each in expected])
        assert [type(x) for x in result.values()] == [type(x) for x in samples[0].values()]
    assert same(flip(tr.take(batch, 1)), flip(samples[1]))
    assert tr.transfer(batch, torch.half, strict=True)["boxes"].canvas_size == (4, 6)


def test_the_laws():
    for each in sample(0).values():
        check_collection(each)


def test_rules_reach_them():
    images = [tv.Image(torch.ones(3, n, 2)) for n in (1, 2)]
    padded = tr.collate(images, pad=0)
    assert (type(padded), padded.shape) == (tv.Image, (2, 3, 2, 2))
    channels = tr.split(padded, 1, keep=tr.Axis(1))
    assert (type(channels[0]), len(channels)) == (tv.Image, 3)


@pytest.mark.parametrize("join", [tr.collate, tr.concat])
def test_boxes_that_differ(join):
    for other in (boxes(1, canvas=(8, 8)), boxes(1, "XYWH"), torch.ones(1, 4)):
        with pytest.raises(tr.StructureError, match=r"\['boxes'\].*format and canvas"):
            join([{"boxes": boxes(0)}, {"boxes": other}])


def test_an_image_with_no_boxes_leaves_the_class():
    none = torch.zeros(0, 4)
    assert same(tr.concat([boxes(1), none]), boxes(1))
    padded = tr.collate([boxes(1), none], pad=0)
    assert (type(padded), padded.canvas_size) == (tv.BoundingBoxes, (4, 6))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half])
@pytest.mark.parametrize(
    "cast",
    [
        tr.transfer,
        lambda batch, dtype: tr.transfer(batch, dtype, strict=True),
        lambda batch, dtype: tr.transfer(batch, dtype, copy=True),
        lambda batch, dtype: tr.pack(batch).to(dtype).unpack(),
    ],
    ids=["transfer", "strict", "copy", "packed"],
)
def test_coordinates_are_never_cast_below_float32(cast, dtype):
    batch = sample(4001)
    moved = cast(batch, dtype)
    assert moved["image"].dtype == dtype
    assert same([moved["boxes"], moved["points"]], [batch["boxes"], batch["points"]])
    wide = cast(batch, torch.double)
    assert wide["boxes"].dtype == torch.double
    assert same(cast(wide, dtype)["boxes"], batch["boxes"])


def test_rules_hold_for_coordinates():
    moved = tr.transfer(sample(0), "meta", torch.double, keep={"boxes": tr.Keep.DTYPE})
    assert (moved["boxes"].is_meta, moved["boxes"].dtype) == (True, torch.float)
    assert (moved["points"].canvas_size, moved["points"].dtype) == ((4, 6), torch.double)


def test_boxes_of_another_format_are_not_put():
    for other in (boxes(1, "XYWH"), boxes(1, canvas=(8, 8))):
        buffer = {"x": torch.zeros(1), "boxes": boxes(0)}
        with pytest.raises(tr.StructureError, match="differ"):
            tr.put(buffer, [0], {"x": torch.ones(1), "boxes": other})
        assert same(buffer, {"x": torch.zeros(1), "boxes": boxes(0)})


def test_image_list():
    images = ImageList(torch.rand(2, 3, 4, 4, requires_grad=True), [(4, 4), (2, 3)])
    check_collection(images)
    assert tr.transfer(images, torch.half).tensors.dtype == torch.half
    assert not tr.detach(images).tensors.requires_grad
    assert tr.concat([tr.take(images, [1]), images]).image_sizes == [(2, 3), (4, 4), (2, 3)]
    assert same(tr.collate(tr.uncollate(images)), images)


def test_boxes_behind_a_plain_tensor_do_not_lose_their_class():
    one = boxes(1)
    assert type(tr.concat([torch.zeros(0, 4), one])) is type(one)
    with pytest.raises(tr.StructureError, match="one class"):
        tr.concat([torch.zeros(1, 4), one])
    with pytest.raises(tr.StructureError, match="one class"):
        tr.collate([torch.zeros(0, 4), one], pad=0)
    with pytest.raises(tr.StructureError, match="one class"):
        tr.collate([torch.zeros(1, 4), one])


@pytest.mark.parametrize("shape", [(3,), (2, 3), (2, 1, 3), (0,), (2, 0), (0, 2)])
def test_a_buffer_has_the_classes_of_its_sample(shape):
    one, flip = sample(1), v2.RandomHorizontalFlip(1)
    buffer = tr.allocate(one, shape)
    for key, value in one.items():
        assert (type(buffer[key]), vars(buffer[key])) == (type(value), vars(value))
        assert (buffer[key].shape, buffer[key].any()) == ((*shape, *value.shape), False)
    if all(shape):
        tr.put(buffer, last := (-1,) * len(shape), one)
        assert same(flip(tr.take(buffer, last)), flip(one))


def test_two_batch_dimensions_keep_the_classes():
    def results(samples):
        first, second = tr.collate(samples[:3]), tr.collate(samples[3:])
        rollout, mask = tr.stack([first, second]), torch.arange(6).view(2, 3) % 2 == 0
        yield from (rollout, tr.stack([first, second], 1), tr.reshape(rollout, (3, 2), ndim=2))
        yield from (tr.take(rollout, (slice(None), 1)), tr.take(rollout, mask))
        yield from (tr.where(mask[0], first, second), tr.where(mask[0], 0, first))
        yield from (tr.where(mask, rollout, tr.take(rollout, [1, 0])), tr.where(mask, rollout, 2))

    def plain(batch):
        return tr.apply(lambda x: x.as_subclass(torch.Tensor), batch)

    samples = [sample(n) for n in range(6)]
    for found, expected in zip(results(samples), results(plain(samples)), strict=True):
        assert same(plain(found), expected)
        assert [(type(x), vars(x)) for x in found.values()] == [
            (type(x), vars(x)) for x in samples[0].values()
        ]


def test_the_cures_for_boxes_that_differ():
    samples = [{"boxes": boxes(1)}, {"boxes": boxes(2, "XYWH")}]
    with pytest.raises(tr.StructureError, match=r"one class, format.*in a Keep.LIST field"):
        tr.collate(samples)
    keep = {"boxes": tr.Keep.LIST}
    listed = tr.concat([tr.collate([each], keep=keep) for each in samples], keep=keep)
    assert same(tr.uncollate(listed, keep=keep), samples)
    converted = tr.collate(map(v2.ConvertBoundingBoxFormat("XYXY"), samples))
    assert converted["boxes"].tolist() == [[[1, 0, 2, 2]], [[2, 0, 5, 2]]]
