"""Makes ops run as variants without waiting for their calls to repeat."""


def force(assign):
    import torch  # noqa: F401
    from torchless.core.forms import call_sites

    call_sites.forget()
    for name, value in {"SIGHTINGS": 0, "_SURELY_PAYS": 0, "MOST_TRACES": 32, "_MOST_REFUSALS": 32}.items():
        assign(call_sites, name, value)


def keep_caches():
    """For a test that counts on repeats, which are forgotten when earlier tests have spent the caches' budget."""
    from torchless.core.tensor import shape_caches

    shape_caches._spent = 0


def watch(assign):
    """Returns a function that says whether a variant of the named op has served a call after the traced one."""
    from torchless.capture.eager import calls
    from torchless.core.forms import call_sites

    reused = set()

    def trace(site, args, kwargs):
        if (found := calls.trace(site, args, kwargs)) is None:
            return None
        name, served = getattr(site.function, "__self__", None), []
        name = name.name if name else site.function.__name__

        def link(following):
            variant = found[0](lambda *_: served)

            def counted(args, kwargs):
                if (result := variant(args, kwargs)) is served:
                    return following(args, kwargs)
                reused.update([name] * len(served))
                served[:] = [True]
                return result

            return counted

        return link, found[1]

    assign(call_sites, "trace", trace)
    return reused.__contains__
