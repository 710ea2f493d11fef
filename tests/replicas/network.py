"""Loopback proxies between named parties, which can stop the bytes in either direction."""

import asyncio
import contextlib
import threading


class Network:
    def __init__(self):
        self._loop = asyncio.new_event_loop()
        self._blocked = set()
        self._changed = asyncio.Condition()
        self._servers = []
        self._connections = {}  # The two parties, by task.
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def route(self, caller, callee, target):
        """Returns the address at which the caller reaches the target."""

        async def listen():
            def accept(reader, writer):
                task = asyncio.ensure_future(self._carry(caller, callee, target, reader, writer))
                self._connections[task] = caller, callee
                task.add_done_callback(self._connections.pop)

            self._servers.append(await asyncio.start_server(accept, "127.0.0.1", 0))
            return self._servers[-1].sockets[0].getsockname()[1]

        return f"127.0.0.1:{self._run(listen())}"

    def block(self, *ways):
        """Each way is a sender and a receiver."""
        self._blocked |= set(ways)

    def heal(self, lose=False):
        """What has been held up arrives late, or with `lose` never."""

        async def heal():
            for task, (caller, callee) in list(self._connections.items()):
                if lose and self._blocked & {(caller, callee), (callee, caller)}:
                    task.cancel()
            self._blocked = set()
            async with self._changed:
                self._changed.notify_all()

        self._run(heal())

    def close(self):
        async def close():
            for server in self._servers:
                server.close()
            for task in (tasks := list(self._connections)):
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        self._run(close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _carry(self, caller, callee, target, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            await self._pass((caller, callee))
            far_reader, far_writer = await asyncio.open_connection(*target.split(":"))
            with contextlib.closing(far_writer):
                await asyncio.gather(
                    self._pump((caller, callee), reader, far_writer),
                    self._pump((callee, caller), far_reader, writer),
                )

    async def _pass(self, way):
        if way in self._blocked:
            async with self._changed:
                await self._changed.wait_for(lambda: way not in self._blocked)

    async def _pump(self, way, reader, writer):
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 18):
                await self._pass(way)
                writer.write(data)
                await writer.drain()
        await self._pass(way)
        writer.close()
