site_name: controllerkit
site_description: An asyncio framework for Kubernetes controllers
# Pages link to files, so the built site also opens from a folder.
use_directory_urls: false

theme:
  name: readthedocs
  # It would be loaded from another host. Pygments colours the code during the build instead.
  highlightjs: false
  navigation_depth: 3
extra_css: [style.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - toc: {permalink: true}
  - codehilite: {noclasses: true, guess_lang: false}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            show_signature_annotations: true
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            group_by_category: false
            filters: ["!^_"]

nav:
  - Getting started:
      - Overview: index.md
      - tutorial.md
      - controllers.md
      - from-kopf.md
      - from-go.md
  - How-to:
      - kinds.md
      - sets.md
      - blocking.md
      - admission.md
      - changing-kinds.md
      - namespaces.md
      - fleet.md
      - testing.md
      - check.md
      - production.md
      - runbook.md
      - replicas.md
      - applications.md
      - plan.md
      - upgrading.md
      - streams.md
      - inventory.md
      - variants.md
  - Reference:
      - client.md
      - reference.md
      - limits.md
      - compatibility.md
  - Internals:
      - architecture.md
      - guarantees.md
      - performance.md
