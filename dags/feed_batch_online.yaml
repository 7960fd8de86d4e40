name: demo-ctr-hourly
data:
  label: click
features:
  categorical: [user_id, article_id]
  multi_valued: [topics]
  numeric: [age, article_hours]
model:
  hidden: [128, 64]
training:
  batch_size: 1024
