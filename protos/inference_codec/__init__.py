"""Between the value types and `inference.proto`, in both directions, for server and clients."""

# gRPC's default limit on a received message. Nothing larger is sent, but for a request's images.
MAX_MESSAGE_BYTES = 4 * 2**20

# Initial metadata with this key tells the client that its request was admitted.
ADMITTED_KEY = "lockstep-admitted"
# The same metadata has this key once for each of the request's notices.
NOTICE_KEY = "lockstep-notice"

SERVICE = "lockstep.v1.Inference"
CONTROL_SERVICE = "lockstep.v1.Control"
