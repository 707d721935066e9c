"""The kubelet's end of a port-forward, in the protocol v4.channel.k8s.io."""

import asyncio
import contextlib
import ssl
import threading

from aiohttp import web

from tests.backends.kubernetes.network import KUBELET
from tests.support.certificates import make_certificate

PORT = 10250


@contextlib.contextmanager
def serving_port_forwards(folder, address_of):
    async def forward(request):
        port = int(request.query["port"])
        tunnel = web.WebSocketResponse(protocols=["v4.channel.k8s.io"])
        await tunnel.prepare(request)
        for channel in (b"\0", b"\1"):  # data, and errors
            await tunnel.send_bytes(channel + port.to_bytes(2, "little"))
        try:
            address = address_of(request.match_info["pod"])
            reader, writer = await asyncio.open_connection(address, port, local_addr=(KUBELET, 0))
        except (OSError, LookupError) as error:
            await tunnel.send_bytes(f"\1{error}".encode())
            return tunnel

        async def to_the_notebook():
            with contextlib.suppress(OSError):
                while data := await reader.read(2**16):
                    await tunnel.send_bytes(b"\0" + data)
            await tunnel.close()

        answers = asyncio.create_task(to_the_notebook())
        async for message in tunnel:
            if message.type is web.WSMsgType.BINARY:
                writer.write(message.data[1:])
        writer.close()
        await answers
        return tunnel

    certificate, tls = make_certificate(folder), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate.certificate, certificate.key)
    application = web.Application()
    application.router.add_get("/portForward/{namespace}/{pod}", forward)
    runner, loop = web.AppRunner(application, shutdown_timeout=1), asyncio.new_event_loop()
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, KUBELET, PORT, ssl_context=tls).start())
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
