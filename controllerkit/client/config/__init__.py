"""Where the server is and who we are: kubeconfig, credentials, TLS and proxies."""

from controllerkit.client.config._adopted import config_loader
from controllerkit.client.config._credentials import Credentials, Headers, Identity, header_text
from controllerkit.client.config._kubeconfig import parse_kubeconfig
from controllerkit.client.config._loader import Config, by_default, config_from, load_config
from controllerkit.client.config._tls import Tls

__all__ = [
    "Config",
    "Credentials",
    "Headers",
    "Identity",
    "Tls",
    "by_default",
    "config_from",
    "config_loader",
    "header_text",
    "load_config",
    "parse_kubeconfig",
]
