from typing import NamedTuple
MAX_SPLIT=8
FEW_ROWS=8
class Tiles(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int
    split: int = 1
def few_rows_tiles(m,n,k,bits,sms): return Tiles(1<<(m-1).bit_length(),16,256,4,3)
def many_rows_tiles(m,n,k,bits,sms): return Tiles(32,64,256,4,3,2)
