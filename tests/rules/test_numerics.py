"""Linear algebra, Fourier transforms and distances. The expected counts are the textbook ones."""

import pytest
import torch
from torch import linalg

from tests.rules.costs import F32, backward_of, check, counted, rand, traced

N, M, R = 6, 9, 2
SQUARE = torch.eye(N) * N + 1
BATCH = SQUARE.repeat(5, 1, 1)
TALL = rand(M, N)
SIDES = rand(N, R)
QR = 2 * M * N**2 - 2 * N**3 // 3

# name: (operator, function, inputs, FLOPs)
LINEAR_ALGEBRA = {
    "cholesky": ("linalg_cholesky_ex", linalg.cholesky, [SQUARE], N**3 // 3),
    "a batch": ("linalg_cholesky_ex", linalg.cholesky, [BATCH], 5 * N**3 // 3),
    "complex": ("linalg_cholesky_ex", linalg.cholesky, [SQUARE.cfloat()], 4 * N**3 // 3),
    "lu": ("linalg_lu_factor_ex", linalg.lu_factor, [SQUARE], 2 * N**3 // 3),
    "wide lu": ("linalg_lu", linalg.lu, [TALL.T], M * N**2 - N**3 // 3),
    "determinant": ("_linalg_det", linalg.det, [SQUARE], 2 * N**3 // 3),
    "inverse": ("linalg_inv_ex", linalg.inv, [SQUARE], 2 * N**3),
    "solve": ("_linalg_solve_ex", linalg.solve, [SQUARE, SIDES], 2 * N**3 // 3 + 2 * N**2 * R),
    "solve for vectors": ("_linalg_solve_ex", linalg.solve, [BATCH, rand(5, N)], 5 * (2 * N**3 // 3 + 2 * N**2)),
    "one factorization, many solves": (
        "_linalg_solve_ex",
        linalg.solve,
        [SQUARE, rand(5, N, R)],
        2 * N**3 // 3 + 5 * 2 * N**2 * R,
    ),
    "triangular": (
        "linalg_solve_triangular",
        lambda a, b: linalg.solve_triangular(a, b, upper=True),
        [BATCH, SIDES],
        5 * N**2 * R,
    ),
    "triangular, from the right": (
        "linalg_solve_triangular",
        lambda a, b: linalg.solve_triangular(a, b, upper=True, left=False),
        [SQUARE, SIDES.T],
        N**2 * R,
    ),
    "cholesky solve": ("cholesky_solve", torch.cholesky_solve, [SIDES, SQUARE], 2 * N**2 * R),
    "householder": ("geqrf", torch.geqrf, [TALL], QR),
    "qr": ("linalg_qr", linalg.qr, [TALL], 2 * QR),
    "apply q": ("ormqr", torch.ormqr, [TALL, rand(N), rand(M, R)], 4 * M * R * N - 2 * R * N**2),
    "eigh": ("_linalg_eigh", linalg.eigh, [SQUARE], 9 * N**3),
    "eig": ("linalg_eig", linalg.eig, [SQUARE], 25 * N**3),
    "svd": ("_linalg_svd", lambda a: linalg.svd(a, full_matrices=False), [TALL], 14 * M * N**2 + 8 * N**3),
}

# name: (operator, function, inputs, FLOPs, bytes)
TRANSFORMS_AND_DISTANCES = {
    "complex fft": ("_fft_c2c", torch.fft.fft, [rand(3, 16).cfloat()], 3 * 5 * 16 * 4, 2 * 48 * 8),
    "two dimensions": ("_fft_c2c", torch.fft.fft2, [rand(4, 16).cfloat()], 5 * 64 * 6, 2 * 64 * 8),
    "real fft": ("_fft_r2c", torch.fft.rfft, [rand(3, 16)], 3 * 5 * 16 * 4 // 2, 48 * F32 + 27 * 8),
    "inverse real fft": ("_fft_c2r", torch.fft.irfft, [rand(3, 9).cfloat()], 3 * 5 * 16 * 4 // 2, 27 * 8 + 48 * F32),
    "cdist": ("_cdist_forward", torch.cdist, [rand(2, 3, 5), rand(4, 5)], 3 * 24 * 5, (30 + 20 + 24) * F32),
    "cdist by a product": (
        "_euclidean_dist",
        torch.cdist,
        [rand(30, 5), rand(4, 5)],
        3 * 120 * 5,
        (150 + 20 + 120) * F32,
    ),
    "pdist": ("_pdist_forward", torch.pdist, [rand(4, 5)], 3 * 6 * 5, (20 + 6) * F32),
    "pdist backward": ("_pdist_backward", backward_of(torch.pdist), [rand(4, 5)], 2 * 4 * 6 * 5, 2 * (20 + 6) * F32),
}


@pytest.mark.parametrize("name", LINEAR_ALGEBRA)
def test_linear_algebra(name):
    op, function, inputs, flops = LINEAR_ALGEBRA[name]

    report = counted(op, function, *inputs)

    assert (report.macs, report.flops) == (0, flops)
    assert traced(op, function, *inputs)[0] == flops


@pytest.mark.parametrize("name", TRANSFORMS_AND_DISTANCES)
def test_transforms_and_distances(name):
    check(*TRANSFORMS_AND_DISTANCES[name])
