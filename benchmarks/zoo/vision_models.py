"""Architectures from torchvision and timm, with random weights and small images."""

from functools import partial

import torch

# name: the side of the image
_CLASSIFIERS = {
    **dict.fromkeys(["resnet18", "resnext50_32x4d", "densenet121", "mobilenet_v2", "mobilenet_v3_small"], 32),
    **dict.fromkeys(["mnasnet0_5", "shufflenet_v2_x0_5", "efficientnet_b0", "efficientnet_v2_s"], 32),
    **dict.fromkeys(["regnet_y_400mf", "convnext_tiny", "swin_t", "swin_v2_t", "vgg11_bn", "vit_b_32"], 32),
    **dict.fromkeys(["alexnet", "squeezenet1_1", "googlenet"], 64),
    "inception_v3": 75,
    "maxvit_t": 224,
}
_CLASSIFIER_OPTIONS = {
    "vit_b_32": {"image_size": 32},
    "googlenet": {"init_weights": False},
    "inception_v3": {"init_weights": False, "aux_logits": False},
}
_SEGMENTERS = ["fcn_resnet50", "deeplabv3_mobilenet_v3_large", "lraspp_mobilenet_v3_large"]

_SMALL_IMAGES = {"min_size": 64, "max_size": 64}
_FEW_REGIONS = {**_SMALL_IMAGES, "box_batch_size_per_image": 4, "rpn_post_nms_top_n_train": 8}
_DETECTORS = {
    "fasterrcnn_mobilenet_v3_large_fpn": _FEW_REGIONS,
    "maskrcnn_resnet50_fpn": _FEW_REGIONS,
    "keypointrcnn_resnet50_fpn": _FEW_REGIONS,
    "retinanet_resnet50_fpn": _SMALL_IMAGES,
    "fcos_resnet50_fpn": _SMALL_IMAGES,
    "ssdlite320_mobilenet_v3_large": {},
}
_VIDEO = ["r3d_18", "mc3_18", "r2plus1d_18", "swin3d_t"]

# These take any image size.
_TIMM_CONVOLUTIONAL = """
convmixer_768_32 convnextv2_atto cspdarknet53 dla34 dpn68 ecaresnet26t edgenext_xx_small efficientvit_b0 fastvit_t8
focalnet_tiny_srf ghostnetv2_100 hgnetv2_b0 hrnet_w18_small inception_next_atto legacy_xception mambaout_femto mixnet_s
mobilenetv4_conv_small mobileone_s0 mobilevit_xxs nf_regnet_b0 poolformer_s12 pvt_v2_b0 repvgg_a0 repvit_m0_9
res2net50_26w_4s resnest14d resnetv2_50d_evos resnetblur18 rexnet_100 selecsls42 skresnet18 starnet_s050 tresnet_m
tf_efficientnet_cc_b0_4e ese_vovnet19b_dw xcit_nano_12_p16_224 davit_tiny
"""
# These are built for one size.
_TIMM_SIZED = """
beit_base_patch16_224 cait_xxs24_224 coat_lite_tiny convit_tiny deit_tiny_distilled_patch16_224 eva02_tiny_patch14_224
gmlp_ti16_224 mixer_s32_224 pit_ti_224 resmlp_12_224 tnt_s_patch16_224 twins_pcpvt_small visformer_tiny
"""


def _torchvision(name, **options):
    from torchvision.models import get_model

    return get_model(name, weights=None, **options)


def _classifier(name):
    side = _CLASSIFIERS[name]
    batch = 1 if side > 100 else 2
    return _torchvision(name, **_CLASSIFIER_OPTIONS.get(name, {})), (torch.rand(batch, 3, side, side),)


def _segmenter(name):
    return _torchvision(name, weights_backbone=None), (torch.rand(2, 3, 32, 32),)


def _detector(name):
    target = {
        "boxes": torch.tensor([[8.0, 8.0, 48.0, 56.0]]),
        "labels": torch.tensor([1]),
        "masks": torch.ones(1, 64, 64, dtype=torch.uint8),
        "keypoints": torch.tensor([20.0, 20.0, 1.0]).repeat(1, 17, 1),
    }
    model = _torchvision(name, weights_backbone=None, num_classes=2, **_DETECTORS[name])
    return model, (list(torch.rand(2, 3, 64, 64)), [target, target])


def _video(name):
    return _torchvision(name), (torch.rand(2, 3, 4, 32, 32),)


def _optical_flow():
    return _torchvision("raft_small"), (torch.rand(1, 3, 128, 128), torch.rand(1, 3, 128, 128), 2)


def _timm(name, **options):
    import timm

    side = options.get("img_size", 64)
    return timm.create_model(name, **options), (torch.rand(2, 3, side, side),)


TORCHVISION = {
    **{name: partial(_classifier, name) for name in _CLASSIFIERS},
    **{name: partial(_segmenter, name) for name in _SEGMENTERS},
    **{name: partial(_detector, name) for name in _DETECTORS},
    **{name: partial(_video, name) for name in _VIDEO},
    "raft_small": _optical_flow,
}
TIMM = {
    **{name: partial(_timm, name) for name in _TIMM_CONVOLUTIONAL.split()},
    **{name: partial(_timm, name, img_size=56 if "patch14" in name else 64) for name in _TIMM_SIZED.split()},
}
