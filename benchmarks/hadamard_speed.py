"""What a Hadamard rotation costs on a GPU: a layer's time in a CUDA graph, over that of the same layer without one.

    python benchmarks/hadamard_speed.py
    python benchmarks/hadamard_speed.py --shape 4096 14336 --activation mxfp8 --sizes 32 64 --tokens 4 1024

docs/rotations.md has the results.
"""

import argparse

from timing import layer_of, randn, require_gpu, rotation, time_layers

from mx_tensor import explain_route

ROUNDS = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", type=int, nargs=2, default=(4096, 4096), metavar=("N", "K"), help="of the weight")
    parser.add_argument("--weight", default="mxfp4", help="a format (default: %(default)s)")
    parser.add_argument("--activation", default="mxfp4", help="a format, or none (default: %(default)s)")
    parser.add_argument("--sizes", type=int, nargs="+", default=(16, 32, 128), help="of the rotated groups")
    parser.add_argument("--tokens", type=int, nargs="+", default=(1, 16, 1024, 8192))
    args = parser.parse_args()
    require_gpu()
    (n, k), activation = args.shape, None if args.activation == "none" else args.activation
    copies = [rotation(layer_of(n, k, args.weight, activation, hadamard=size)) for size in (None, *args.sizes)]
    print(f"{args.weight} x {activation or 'bfloat16'}, a weight of {n} x {k}")
    print(f"{'tokens':>6}  {'route':<11}{'plain, us':>10}" + "".join(f"{size:>8}" for size in args.sizes))
    for tokens in args.tokens:
        x = randn(tokens, k)
        # In turns, so that a change of the GPU's clock slows all alike.
        rounds = [[time_layers(layers, x) for layers in copies] for _ in range(ROUNDS)]
        plain, *rotated = map(min, zip(*rounds, strict=True))
        ratios = "".join(f"{time / plain:>8.3f}" for time in rotated)
        print(f"{tokens:>6}  {explain_route(x, copies[0][0].weight).backend:<11}{plain:>10.1f}{ratios}", flush=True)


if __name__ == "__main__":
    main()
