"""The forms that Kubernetes demands of names. Use them with `fullmatch`."""

import re

# A namespace (RFC 1123).
DNS_LABEL = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")
# A Service, or a kind's plural or version (RFC 1035). It starts with a letter.
SERVICE_NAME = re.compile(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?")
# Most other objects, an API group, or the prefix of a label. The caller checks the length.
DNS_SUBDOMAIN = re.compile(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*")
# A label's value, or its key after the prefix.
LABEL_VALUE = re.compile(r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?")
# An installed operator: a Service's name, with room for the suffixes of the objects named after it.
INSTALLATION_NAME = re.compile(r"[a-z]([-a-z0-9]{0,48}[a-z0-9])?")
