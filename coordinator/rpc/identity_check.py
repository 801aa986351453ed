"""Tells a caller whether its certificate or invitation is good, and changes nothing.

It is gRPC's standard health check, on the workers' port and behind their mutual TLS.
"""

import grpc
from grpc_health.v1 import health_pb2

from fedstride.common.transport.grpc_io import SITE_NAME_KEY
from fedstride.coordinator.membership.site_table import Refused
from fedstride.coordinator.rpc.auth import Abort, Auth, Context


def handler(auth: Auth) -> grpc.GenericRpcHandler:
    async def check(_: bytes, context: Context) -> bytes:
        try:
            caller = auth.verify(context)
        except Refused as refusal:
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, str(refusal))
        except Abort as abort:
            await context.abort(abort.code, abort.details)
        context.set_trailing_metadata([(SITE_NAME_KEY, caller.name.encode())])
        return bytes(health_pb2.HealthCheckResponse(status="SERVING").SerializeToString())

    methods: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
        "Check": grpc.unary_unary_rpc_method_handler(check)
    }
    return grpc.method_handlers_generic_handler("grpc.health.v1.Health", methods)
