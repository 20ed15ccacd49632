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
  - Start:
      - Overview: index.md
      - tutorial.md
      - from-kopf.md
      - from-go.md
  - Write:
      - controllers.md
      - blocking.md
      - sets.md
      - kinds.md
      - client.md
      - changing-kinds.md
      - namespaces.md
      - fleet.md
      - streams.md
      - admission.md
      - testing.md
  - Run:
      - production.md
      - replicas.md
      - upgrading.md
  - Tools:
      - inventory.md
      - variants.md
  - Look up:
      - guarantees.md
      - limits.md
      - performance.md
      - compatibility.md
      - architecture.md
      - reference.md
