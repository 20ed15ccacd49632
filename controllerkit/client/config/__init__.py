"""Where the server is and who we are: kubeconfig, credentials, TLS and proxies."""

from controllerkit.client.config.adopted import config_loader
from controllerkit.client.config.credentials import Credentials, Headers, Identity, header_text
from controllerkit.client.config.kubeconfig import parse_kubeconfig
from controllerkit.client.config.loader import Config, by_default, config_from, load_config
from controllerkit.client.config.tls import Tls, Trust

__all__ = [
    "Config",
    "Credentials",
    "Headers",
    "Identity",
    "Tls",
    "Trust",
    "by_default",
    "config_from",
    "config_loader",
    "header_text",
    "load_config",
    "parse_kubeconfig",
]
