import pytest

import torch

SIZES = dict(zip("abcdijk", (2, 3, 4, 5, 6, 7, 8)))
EQUATIONS = """
    bik,bkj->jbi bik,bkj->bij bik,bkj->ijb ik,kj->ji abk,kcd->dbca i,j->ji ab,cb->cba ab,ab->ba abk,bak->ba abc->ca
    abk,cd->dab bid,bjd->bji abid,abjd->aibj ak,bk->ba
""".split()


@pytest.mark.parametrize("equation", EQUATIONS)
def test_a_result_has_the_strides_of_pytorch(equation, device, expect):
    terms = equation.partition("->")[0].split(",")
    result = torch.einsum(equation, *[torch.randn([SIZES[label] for label in term]).to(device) for term in terms])
    expect([result.stride(), result], rtol=1e-4, atol=1e-4)
