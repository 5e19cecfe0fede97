"""Any order of redirects, DNS changes, cancellations and closes, against a model."""

import asyncio
import contextlib
import itertools

import httpx
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from safefetch import AsyncClient, AsyncFetcher, Blocked, Fetcher
from tests.support.origin import CHUNKED, CLOSE, Origins, chunk, head, redirect, reply

MAX_HOPS = 3
HOSTS = ["a.site.test", "b.site.test"]
ANSWERS = [[Origins.PUBLIC], [Origins.INTERNAL], [Origins.PUBLIC, Origins.INTERNAL], []]
ENDINGS = {
    "sized": lambda body: [reply(body)],
    "chunked": lambda body: [head(CHUNKED), chunk(body), 0.001, chunk(b"")],
    "closing": lambda body: [reply(body, CLOSE)],
    "with a second response": lambda body: [reply(body) + reply(b"wrong")],
    "slow": lambda body: [0.004, reply(body)[:-1], 0.002, body[-1:]],
}
chains = st.lists(st.sampled_from(HOSTS), min_size=1, max_size=MAX_HOPS + 1)
endings = st.sampled_from(list(ENDINGS))


class Network(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.origins = Origins()
        self.public = self.origins.start()
        self.internal = self.origins.internal(port=self.public.port)
        self.origins.dns.update(dict.fromkeys(HOSTS, ANSWERS[0]))
        self.runner = self.origins.enter_context(asyncio.Runner())
        self.tokens = itertools.count()
        self.may_see_key = set()
        self.open_clients()

    def open_clients(self):
        options = self.origins.settings(
            max_hops=MAX_HOPS,
            budget_seconds=10,
            send_credentials=True,
            limits=httpx.Limits(max_connections=2),
            headers={"X-Api-Key": "k"},
        )
        self.fetcher, self.async_fetcher = Fetcher(**options), AsyncFetcher(**options)
        self.client = AsyncClient(**options, follow_redirects=True, timeout=None)

    def close_clients(self):
        self.fetcher.close()
        self.runner.run(self.async_fetcher.aclose())
        self.runner.run(self.client.aclose())

    def teardown(self):
        self.close_clients()
        self.origins.close()

    def publish(self, hosts, ending):
        token = f"token{next(self.tokens)}"
        script = ENDINGS[ending](token.encode())
        for hop, host in reversed(list(enumerate(hosts))):
            self.public.serve(*script, path=(path := f"/{token}/{hop}"))
            if set(hosts[: hop + 1]) == {hosts[0]}:
                self.may_see_key.add(path)
            script = [redirect(url := f"http://{host}:{self.public.port}{path}")]
        return url, token

    @contextlib.contextmanager
    def judged(self, hosts):
        """A pooled connection may outlive a DNS change, so a bad answer only may refuse."""
        answers = [self.origins.dns[host] for host in hosts]
        try:
            yield
        except Blocked as error:
            if error.reason == "too_many_hops":
                assert len(hosts) > MAX_HOPS
            else:
                assert error.reason == "private_address"
                assert Origins.INTERNAL in self.origins.dns[error.host]
        except httpx.ConnectError:
            assert [] in answers
        else:
            assert len(hosts) <= MAX_HOPS

    @rule(host=st.sampled_from(HOSTS), answer=st.sampled_from(ANSWERS))
    def change_dns(self, host, answer):
        self.origins.dns[host] = answer

    @rule()
    def server_closes_its_connections(self):
        self.public.hang_up()

    @rule()
    def replace_the_clients(self):
        self.close_clients()
        self.open_clients()

    @rule(hosts=chains, ending=endings, read=st.booleans())
    def stream(self, hosts, ending, read):
        url, token = self.publish(hosts, ending)
        with self.judged(hosts), self.fetcher.stream(url) as response:
            assert not read or response.read().decode() == token

    @rule(
        fetches=st.lists(
            st.tuples(chains, endings, st.sampled_from([0, 0.001, 0.003, 0.006, None])),
            min_size=1,
            max_size=4,
        ),
        through_client=st.booleans(),
    )
    def fetch_together_and_cancel_some(self, fetches, through_client):
        get = self.client.get if through_client else self.async_fetcher.fetch

        async def fetch(hosts, ending, patience):
            url, token = self.publish(hosts, ending)
            with contextlib.suppress(TimeoutError), self.judged(hosts):
                assert (await asyncio.wait_for(get(url), patience)).text == token

        async def together():
            await asyncio.gather(*itertools.starmap(fetch, fetches))

        self.runner.run(together())

    @invariant()
    def nothing_internal_is_reached(self):
        assert self.internal.accepted == 0

    @invariant()
    def the_key_goes_to_the_first_origin_alone(self):
        for seen in self.public.requests[:]:
            assert ("x-api-key" in seen.headers) == (seen.target in self.may_see_key)


TestNetwork = Network.TestCase
TestNetwork.settings = settings(max_examples=40, stateful_step_count=20)
