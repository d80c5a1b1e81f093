"""Random loops whose step gets Python numbers that change, and takes them through Python on their way to tensors."""

import random

from training_programs import STEPS

LOOKS = "  # looks at a value"
"""Marks a line after which a step need not replay."""

_HELPERS = """import functools, math, operator
def same(value, *rest, **named): return value
def second(*values): return values[1]
def named(**values): return values.pop('value', None) if values else 0
def passing(function): return lambda *args, **kwargs: function(*args, **kwargs)
def guarded(value):
    try: return 1 / value
    except ZeroDivisionError: return 3
def generated(*values): yield from values
class Scale:
    gain = 2
    def __call__(self, value): return value * self.gain
class Shift(Scale):
    def __call__(self, value): return super().__call__(value) + 1
shift, wrapped, partial = Shift(), passing(second), functools.partial(second, 0)"""
_CARRYING = """{0} + {1}; {0} - 2; {0} * 0.5; -{0}; {0} / 4; {0} // 2; {0} % 3; abs({0}); float({0}); int({0})
    math.cos({0}); same({0}, {1}); same(value={0}, other={1}); second({1}, {0}); second(*[{1}, {0}]); named(value={0})
    same(**{{'value': {0}}}); wrapped(x, {0}); partial({0}); ({0}, {1})[1]; [{0}, x][0]; {{'a': {0}, 'b': {1}}}['b']
    ({0} if {1} is not None else 0); ({0} if isinstance({1}, float) else 1); (w := {0}) + w; shift({0})
    ({0} if {0} < 1e30 else 1)"""
_LOOKING = """({0} if {0} > {1} else 1); ({0} or {1}); int({0} == 1); int(not {0}); (2 if 0 <= {0} < 3 else {1})
    sum([{0}, {1}]); sorted([{0}, {1}])[0]
    len(f'{{{0}}}'); len('%s' % {0}); len({{{0}, 1}}); (lambda: {0})(); (lambda v={0}: v)(); [v for v in ({0}, 2)][0]
    next(generated({0})); guarded({0}); operator.add({0}, 1); next(map(same, [{0}])); ({0}).real; divmod({0}, 2)[1]
    (3, 4)[int({0}) % 2]; dict(a={0})['a']; float(np.float64({0})); [0, {0}][::-1][0]; locals()['a']; max({0}, 1.5)"""
_STATEMENTS = "{0}, {1} = {1}, {0}", "{0} += {1}", "pair = [{0}, {1}]; {1}, {0} = pair", "{0} = {1} = {0}"
_CHANGES = "pair = [{0}, {1}]; pair.reverse(); {0} = pair[0]", "for {0} in ({1}, {0} + 1): {1} += 1"
_USES = """y + {0}; {0} - y; y * {0}; y.add({0}); y.clone().sub_({0}); (y.double() * {0}).float(); y + torch.tensor({0})
    y + torch.full_like(y, {0}); y + x.new_tensor([{0}, 1, {1}]); y + (torch.arange(3, device=DEVICE) * {0})"""
_VALUES = "0, 1, 2, 3, -1, 7, 40", "0.0, -0.0, 1.0, 0.5, 2.0, -3.25, 9.5", "0, 1, 1.0, True, 2, 2.5, 3"


def _choices(text: str) -> list[str]:
    return [each.strip() for each in text.replace("\n", ";").split(";")]


def numbers(rng: random.Random) -> list[str]:
    def filled(template: str) -> str:
        return template.format(*rng.sample("abc", 2))

    body = ["y, c = x * 1, a - b"]
    for _ in range(rng.randint(3, 10)):
        looks = rng.random() < 0.08
        if rng.random() < 0.2:
            line = filled(rng.choice(_CHANGES if looks else _STATEMENTS))
        else:
            line = f"{rng.choice('abc')} = {filled(rng.choice(_choices(_LOOKING if looks else _CARRYING)))}"
        body += [line + LOOKS * looks] + [f"y = {filled(rng.choice(_choices(_USES)))}"] * (rng.random() < 0.6)
    body.append("return y, " + rng.choice(("c", "a + 1", "y.sum().item()", "same(y[0, 0].item() / 2)")))
    pools = rng.choices(_VALUES, (5, 5, 1), k=2)
    given = ", ".join(f"({', '.join(rng.choice(pool.split(', ')) for pool in pools)})" for _ in range(3 * STEPS))
    return [
        _HELPERS,
        "\n    ".join(["def step(x, a, b):", *body]),
        f"step, data = compiled(step), normal(({3 * STEPS}, 2, 3), float32, {rng.randrange(1 << 30)})",
        f"found = [step(x, a, b=b) for x, (a, b) in zip(data, [{given}])]" + LOOKS * (_VALUES[2] in pools),
        "s0, s1 = torch.stack([y for y, _ in found]), torch.tensor([float(number) for _, number in found])",
        "v0 = torch.tensor([type(number) is int for _, number in found])",
    ]
